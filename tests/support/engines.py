"""Drives an engine core in token ids, with no frontend."""

from collections import defaultdict

from headrace.core.options import EngineOptions
from headrace.engine.build import load_engine
from headrace.loading.model import Model


def open_engine(folder, **options):
    return load_engine(Model(EngineOptions(model=folder, **options)), show_progress=False)


def run_requests(engine, requests, processors=None):
    """Each request's updates. `processors` go by the requests' ids."""
    for request in requests:
        engine.add(request, processor=(processors or {}).get(request.id))
    updates = defaultdict(list)
    while engine.has_requests:
        for update in engine.step():
            updates[update.request_id].append(update)
    return [updates[request.id] for request in requests]


def samples_of(updates):
    return [sample for update in updates for sample in update.samples]
