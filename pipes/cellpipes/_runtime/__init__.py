"""Threads, buffers, shared memory and the setting in which users' code runs."""
