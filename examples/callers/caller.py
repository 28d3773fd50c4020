import json
import os
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

SERVER = os.environ.get("TIDEGATE_SERVER", "http://127.0.0.1:8080")
HEADERS = {"X-Tidegate-Token": os.environ.get("TIDEGATE_TOKEN", "")}


def post(path: str, **body: object) -> dict[str, Any]:
    request = Request(SERVER + path, json.dumps(body).encode(), HEADERS)
    try:
        with urlopen(request, timeout=2) as response:
            return dict(json.load(response))
    except HTTPError as error:
        raise RuntimeError(f"Tidegate: {error.code} {error.read().decode()}") from error


# A refusal is a normal response, not an error.
decision = post("/check", key="alice")
print("allowed" if decision["allowed"] else f"refused: {decision['reason']}")

# Reserve an estimate, do the work, and settle the actual cost even if the work fails.
decision = post("/check", key="alice", cost=20, holdFor="30s")
if decision["allowed"]:
    used = 0
    try:
        used = len("the work")
        print(f"used {used}")
    finally:
        if "hold" in decision:
            post("/settle", hold=decision["hold"], cost=used)
