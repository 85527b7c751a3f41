"""All that knows `IterDataPipe` graphs, torchdata or third-party loaders."""
