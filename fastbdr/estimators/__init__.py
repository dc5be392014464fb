"""Estimators for scikit-learn: a fast k-NN, and label-noise removal around any classifier."""

from fastbdr._extras import require

require("sklearn", "sklearn")
