"""`plainrl report`: from runs to learning curves and tables."""
