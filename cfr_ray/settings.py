"""`Settings` and its sections, for programs that build them. They are defined in `config`."""

from cfr_ray.config.settings import (
    BackboneSettings,
    CacheSettings,
    ClusterSettings,
    DataSettings,
    DType,
    EncodeSettings,
    ExpertSettings,
    GenerateSettings,
    LearSettings,
    ReviewSettings,
    RouterSettings,
    ScorerName,
    Section,
    ServeSettings,
    Settings,
    TrainSettings,
)

__all__ = [
    "BackboneSettings",
    "CacheSettings",
    "ClusterSettings",
    "DType",
    "DataSettings",
    "EncodeSettings",
    "ExpertSettings",
    "GenerateSettings",
    "LearSettings",
    "ReviewSettings",
    "RouterSettings",
    "ScorerName",
    "Section",
    "ServeSettings",
    "Settings",
    "TrainSettings",
]
