"""Starts the server. The model runs on the caller's thread, as its plugin expects, and HTTP on another."""

import ipaddress
import os
import socket
import threading
from importlib.util import find_spec
from typing import Any, NoReturn

from uzaleat.errors import UzaleatError
from uzaleat.model import load
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath, ServeOptions

NEEDED = ("fastapi", "uvicorn", "llguidance")
CLOSING_SECONDS = 2
BACKLOG = 128  # asyncio accepts this many before any can be closed, and a process often has only 1,024 files


def _listener(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        # asyncio sends small writes at once only on a socket that names its protocol.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "this machine has no such name"
        raise UzaleatError(f"cannot listen on {host}, port {port}: {reason}; give another --port or --host") from error


def _address(listener: socket.socket) -> tuple[str, bool]:
    """The server's URL for a browser, and whether other machines can reach it."""
    host, port, *_ = listener.getsockname()
    address = ipaddress.ip_address(host)
    shown = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    return f"http://{shown}:{port}", not address.is_loopback


def serve(path: FilePath | None = None, *, monitor: Monitor | None = None, **options: Any) -> NoReturn:
    """Serves a model until Ctrl-C, and then raises KeyboardInterrupt. The options are the flags of `uzaleat serve`."""
    asked = ServeOptions.of({name: options.pop(name) for name in vars(ServeOptions()) if name in options})
    if missing := [name for name in NEEDED if not find_spec(name)]:
        raise UzaleatError(f"serve needs the extra [serve]; install it with `pip install {' '.join(missing)}`")
    import uvicorn

    from uzaleat.serving.access import AccessMiddleware, Connection
    from uzaleat.serving.app import make_app
    from uzaleat.serving.served import Served

    monitor = monitor or Monitor()
    with _listener(asked.host, asked.port) as listener, load(path, monitor=monitor, **options) as model:
        if model.info()["labels"]:
            raise UzaleatError(
                f"{model.name} is a classifier, for which OpenAI's API has no endpoint; use `uzaleat classify`, "
                "or `Model.classify` in a server of your own"
            )
        served = Served(model, asked.slots, monitor)
        config = uvicorn.Config(
            make_app(served, AccessMiddleware(asked.api_key, asked.host), monitor),
            log_config=None,
            log_level="critical",
            lifespan="off",
            ws="none",
            http=Connection,
            backlog=BACKLOG,
            timeout_graceful_shutdown=CLOSING_SECONDS,
        )
        server, (address, is_exposed) = uvicorn.Server(config), _address(listener)
        http = threading.Thread(target=server.run, args=([listener],), daemon=True)
        http.start()
        try:
            if is_exposed and not asked.api_key:
                monitor.warning("anyone who can reach this machine can use the model; give --api-key to prevent that")
            page = "" if served.kind == "encoder" else f"Chat at {address}/, or give"
            monitor.note(
                f"Serving {served.name}: {served.manner}.\n{page or 'Give'} a client the base URL {address}/v1"
            )
            served.queue.serve()
        finally:
            server.should_exit = True
            http.join(2 * CLOSING_SECONDS)
