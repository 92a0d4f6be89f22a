"""The parts of `on_gpu.py`.

`schedule`, `supervisor`, `report` and `summary` run in the parent, which never touches the GPU.
`worker` runs in each child, with one of the modules in `stages`.
"""
