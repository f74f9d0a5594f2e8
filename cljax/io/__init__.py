"""What every stored file shares: an atomic write, the check of its format, and the migrations."""
