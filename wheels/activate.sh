# Source this from the project's root, to put the release tools on PATH. They need Python 3.11.5.
tools=$PWD/build/release/tools
if ! cmp --silent wheels/requirements.txt "$tools/requirements.txt"; then
  "${PYTHON:-python3}" -m venv --clear "$tools"
  "$tools/bin/python" -m pip install --quiet --requirement wheels/requirements.txt
  cp wheels/requirements.txt "$tools"
fi
export PATH=$tools/bin:$PATH
