"""Work on whole files: describing one, and writing one anew."""

from cellpipes._files.inspecting import Report, inspect
from cellpipes._files.repacking import repack

__all__ = ["Report", "inspect", "repack"]
