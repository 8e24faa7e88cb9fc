"""The check that the requested device can be used, before any pixel is read."""

from distseg.core.errors import InputError, format_option
from distseg.engine.backend import DeviceUnavailableError
from distseg.engine.dataset import create_backend
from distseg.runtime.executor import create_task_inputs
from distseg.runtime.session import Session


def validate_device(device: str, session: Session) -> None:
    """Raise InputError unless this process, or on a cluster one of the workers, can use `device`."""
    if device == "cpu":
        return
    try:
        with session.open_executor(1) as executor:
            executor.map_items(_open_device, create_task_inputs([device]))
    except DeviceUnavailableError as error:
        location = "a worker of the cluster" if session.connection else "this machine"
        raise InputError(
            f"{format_option('device', device)}, but {location} has no usable GPU. {error} "
            f"{format_option('device', 'cpu')} gives the same result."
        ) from error


def _open_device(device: str) -> str:
    return create_backend(device).open_device()
