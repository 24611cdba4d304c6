"""The worker. Start with `pipeline`, which has the steps that each job goes through. `lifecycle` puts the parts of a
run together, and `contracts` says how features join in."""
