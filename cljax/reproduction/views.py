"""Each target's table, and its figure if it has one."""

from cljax.reproduction import feature_views, own_views, quantile_views, vcbml_views

TABLES = quantile_views.TABLES | vcbml_views.TABLES | own_views.TABLES | feature_views.TABLES
FIGURES = quantile_views.FIGURES | vcbml_views.FIGURES
