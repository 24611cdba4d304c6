"""The worker. Start with `pipeline`, which has the steps that each job goes through. `lifecycle` builds and stops the
worker's parts, and `contracts` says how a feature adds a part of its own."""
