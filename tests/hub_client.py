from huggingface_hub import constants


def point_at(address, cache, monkeypatch, **settings):
    """Has the hub's client ask a stand-in, and keep its files in `cache`."""
    usual = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in (usual | settings).items():
        monkeypatch.setattr(constants, name, value)
