"""ContraCAM (Mo et al., 2021): unsupervised object localization, and object-aware pretraining."""
