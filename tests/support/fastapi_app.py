"""A FastAPI app for the web tests."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse


@asynccontextmanager
async def lifespan(app):
    yield {"ready": True}


api = FastAPI(lifespan=lifespan)
api.root_path = "/api/v1"  # as the constructor's deprecated option does


@api.get("/items/{name}")
def item(name: str, request: Request):
    return {"name": name, "url": str(request.url_for("item", name="x")), "ready": request.state.ready}


@api.get("/login")
def login():
    response = RedirectResponse("/private/me")
    response.set_cookie("user", "ada", path="/private")
    return response


@api.get("/private/me")
def me(request: Request):
    return request.cookies


@api.get("/die")
def die():
    os._exit(3)
