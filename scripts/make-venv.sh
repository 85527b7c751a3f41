#!/usr/bin/env bash
# Usage: make-venv.sh VERSION FOLDER. Makes a virtual environment on that Python version, unless it exists.
set -euo pipefail
version=$1 folder=$2 uv=${UV:-uv}

[ -x "$folder/bin/python" ] && exit 0

python=$("$uv" python find --system --no-project "$version" 2>/dev/null) || python=
if [ -z "$python" ] && command -v pyenv >/dev/null && installed=$(pyenv latest "$version" 2>/dev/null); then
    python=$(pyenv prefix "$installed")/bin/python
fi
if [ -z "$python" ] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/$folder-python" --channel conda-forge "python=$version"
    python=$PWD/$folder-python/bin/python
fi
# Given only a version, uv downloads it.
"$uv" venv --quiet --python "${python:-$version}" "$folder"
