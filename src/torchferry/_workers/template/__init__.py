"""The template: a helper process that imports libraries once, and forks a worker whenever it is asked.

It serves a parent that cannot be forked itself. `multiprocessing`'s fork server has the same idea, but its list of
imports is fixed when it starts, and its workers keep the environment and the modules of that moment. A worker must get
what a new interpreter would get now. So the template imports more as it is asked to, and records what those imports
depended on: variables, source files and the working directory. When one of them changes, or an import makes forking
unsafe, it refuses the request and the parent starts another template.

    client        in the parent: asks for workers, and starts or replaces the template
    warming       in the parent: starts the template early, while the script is still importing
    server        in the template: the main loop
    imports       in the template: makes the imports, and knows when they are outdated
    source_watch  in the template: notices that an imported file has changed
    spares        in the template: forks that are made ahead, so that a request need not wait for one
"""
