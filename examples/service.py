"""A gate behind FastAPI.

pip install fastapi python-multipart uvicorn
GATE=gate uvicorn --factory service:create_app
curl -F file=@part.jpg localhost:8000/decide
"""

import logging
import os

from fastapi import FastAPI, UploadFile

import shaken


def create_app(folder=None):
    gate = shaken.load(folder or os.environ["GATE"])
    gate.when_drifted(lambda drift: logging.error(drift.message))
    app = FastAPI()

    # Not async, so that FastAPI runs it in a thread and the other routes stay quick.
    @app.post("/decide")
    def decide(file: UploadFile):
        decision = gate(file.file.read(), spot_check=0.02)[0]
        return {
            "label": decision.label,
            "accepted": decision.accepted,
            "reason": decision.reason,
            "spot_check": decision.spot_check,
        }

    @app.get("/drift")
    def drift():
        state = gate.drift
        return {"lapsed": state.lapsed, "images": state.images, "message": state.message}

    return app
