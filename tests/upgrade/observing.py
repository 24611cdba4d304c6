"""What an app says about its store, as plain values. The released code and today's are asked the same questions."""

import msgspec


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


def as_far_as(known, found):
    """`found` without the fields that were added after `known` was written."""
    if isinstance(known, dict) and isinstance(found, dict):
        return {key: as_far_as(known[key], found[key]) for key in known if key in found}
    if isinstance(known, list) and isinstance(found, list) and len(known) == len(found):
        return list(map(as_far_as, known, found))
    return found


def assert_same(found, wanted):
    assert (found, type(found)) == (wanted, type(wanted))


def observe(app, jobs, workflows):
    """`jobs` maps names to (id, queue), and `workflows` maps names to ids."""
    handles = {name: app.job(*place) for name, place in jobs.items()}
    flows = {name: app.workflow(id) for name, id in workflows.items()}
    queues = app.queues()
    return plain(
        {
            # Values are compared as objects elsewhere, since their text depends on the libraries' versions.
            "jobs": {name: msgspec.structs.replace(job.info(), value=None) for name, job in handles.items()},
            "logs": {name: job.logs() for name, job in handles.items()},
            "workflows": {name: flow.info() for name, flow in flows.items()},
            "steps": {name: flow.steps() for name, flow in flows.items()},
            "edges": {name: sorted(flow.graph().edges) for name, flow in flows.items()},
            "open workflows": sorted(info.id for info in app.workflows()),
            "dead letters": sorted((info.id, info.queue, info.reason) for info in app.dead_letters()),
            "counts": {queue.name: queue.counts() for queue in queues},
            "paused": sorted(queue.name for queue in queues if queue.status().paused),
            "schedules": {
                info.name: {
                    field: getattr(info, field)
                    for field in info.__struct_fields__
                    if field not in ("active", "next_run")
                }
                for info in app.schedules()
            },
        }
    )


def observe_extension(app, jobs, workflows):
    """The same, and what cbe4747 could not be asked."""
    durable = {name: app.job(*place) for name, place in jobs.items() if name.startswith("durable")}
    return observe(app, jobs, workflows) | plain(
        {
            "histories": {name: job.history() for name, job in durable.items()},
            "keys": {
                queue.name: sorted((each.kind, each.key, each.waiting) for each in queue.keys(limit=100))
                for queue in app.queues()
            },
        }
    )
