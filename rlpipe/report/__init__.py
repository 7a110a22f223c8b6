"""Statistics, figures and dashboards made from run folders."""
