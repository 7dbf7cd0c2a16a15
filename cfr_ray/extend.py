"""What another package imports to add a router or a method. docs/extending.md has an example."""

from cfr_ray.config.plugins import MethodSpec
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.inference.runner import Generation, Runner
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.routing.kind import Arrays, Domains, RouterKind, Scoring
from cfr_ray.routing.moments import Features, Moments
from cfr_ray.training.trainable import TrainableModel

__all__ = [
    "Arrays",
    "Domains",
    "Encoded",
    "Features",
    "Files",
    "Generation",
    "Method",
    "MethodSpec",
    "Moments",
    "RouterKind",
    "Runner",
    "Sample",
    "Scoring",
    "TrainableModel",
    "TrainingData",
    "Weights",
]
