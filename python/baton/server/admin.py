"""The routes by which a trainer or an operator changes a worker."""

from fastapi import APIRouter

from baton.server.local import LocalWorker


def admin_router(worker: LocalWorker) -> APIRouter:
    return APIRouter()
