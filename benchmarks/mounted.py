"""Serves a configuration mounted in FastAPI, with uvicorn's and the collector's defaults. Usage: CONFIG PORT"""

import logging
import sys

import uvicorn
from fastapi import FastAPI

from llmgate import Gateway

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    gateway = Gateway.from_toml(sys.argv[1])
    app = FastAPI(lifespan=gateway.lifespan)
    app.mount("/", gateway)
    uvicorn.run(app, port=int(sys.argv[2]), access_log=False, backlog=8192)
