"""A FastAPI app for the web tests."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request


@asynccontextmanager
async def lifespan(app):
    yield {"ready": True}


api = FastAPI(lifespan=lifespan)


@api.get("/items/{name}")
def item(name: str, request: Request):
    return {"name": name, "url": str(request.url_for("item", name="x")), "ready": request.state.ready}


@api.get("/die")
def die():
    os._exit(3)
