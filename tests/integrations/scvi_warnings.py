import pytest

# What scvi-tools' own models and training plans make torch, Lightning and scvi-tools say.
ignore_scvi_warnings = pytest.mark.filterwarnings(
    "ignore:Initializing zero-element tensors is a no-op",
    "ignore:The lr scheduler dict contains the key",
    "ignore:Found .* in eval mode at the start of training",
    "ignore:Disabling adversarial classifier",
    "ignore:Using 1 after custom Dataloader",  # Of its own default for n_samples.
)
