"""The admin routes, by which a trainer or an operator pauses a worker, updates its weights or profiles it."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from baton.server.api import admin
from baton.server.api.http import error_body, json_response, json_route
from baton.server.local import LocalWorker
from baton.utils.errors import RequestError

_POST, _GET_OR_POST = ("POST",), ("GET", "POST")
_ROUTES: dict[str, tuple[type[admin.AdminBody], tuple[str, ...]]] = {
    "/pause_generation": (admin.PauseBody, _POST),
    "/continue_generation": (admin.ContinueBody, _POST),
    "/update_weights_from_disk": (admin.UpdateFromDisk, _POST),
    "/update_weights_from_distributed": (admin.UpdateFromGroup, _POST),
    "/update_weight_version": (admin.RenameWeights, _POST),
    "/init_weights_update_group": (admin.JoinGroupBody, _POST),
    "/destroy_weights_update_group": (admin.LeaveGroupBody, _POST),
    "/release_memory_occupation": (admin.ReleaseMemory, _GET_OR_POST),
    "/resume_memory_occupation": (admin.ResumeMemory, _GET_OR_POST),
    "/start_profile": (admin.StartProfileBody, _GET_OR_POST),
    "/stop_profile": (admin.StopProfileBody, _GET_OR_POST),
}


def admin_router(worker: LocalWorker) -> APIRouter:
    async def answer(request: admin.AdminBody) -> Any:
        try:
            reply = await request.apply(worker)
        except RequestError as error:
            if not isinstance(request, admin.TrainerBody):
                raise
            return json_response({"success": False, "message": error.message} | error_body(error), error.status)
        return PlainTextResponse(reply) if isinstance(reply, str) else reply

    router = APIRouter()

    @router.get("/get_weight_version")
    async def weight_version() -> Response:
        return json_response({"weight_version": worker.engine.weight_version})

    for path, (model, methods) in _ROUTES.items():
        json_route(router, path, model, answer, methods)
    return router
