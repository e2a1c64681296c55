import json

from jaxem.storage.fits import VERSION
from tests.saved import CASES, FOLDER, answers, make

folder = FOLDER / f"format-{VERSION}"
folder.mkdir(exist_ok=True)
for name in CASES:
    if not (folder / f"{name}.npz").exists():
        (fit := make(name)).save(folder / f"{name}.npz")
        (folder / f"{name}.json").write_text(json.dumps(answers(fit, name)) + "\n")
