"""Measurements that are not races between loaders. Each is `study(data, scale) -> figures`."""
