"""`cljax.report`: tables, figures and a page that compare finished runs."""
