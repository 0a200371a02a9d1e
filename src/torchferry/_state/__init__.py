"""Gives a worker that is not a fork of the caller the state that the caller's code would find.

A function finds much without being handed it: the globals of its module, class attributes, and the settings of
libraries. Pickle names a module, and the worker imports it, so all that the caller has changed since is lost. Sending
every module whole does not work either: most hold something that cannot cross, and some values must differ by process.

So the worker imports the modules, and the caller corrects the result in two ways. It *sends* the user's variables that
the sent code can reach, in the payload, where they keep their identity with the arguments. And it *compares* what it
cannot send: the rank describes its own values, and the caller answers with edits.

    sender           sets the pickler up with the rest, which it knows as one `ProgramState`
    reachable        finds the variables; `offers` decides which of them go, and `delivery` puts them in place
    definitions      checks that a function or a class that crosses by name is the caller's
    namespaces       says how each module comes to exist in the worker
    main_script      decides whether workers run the script's top level
    top_level        runs it, or a module's, and `file_effects` keeps that from acting on files a second time
    sqlite_guard     does that for a database, and `settings_guard` undoes what it sets in the process
    edited_modules   serves the code that the caller has imported, if its file has changed; `reloading` follows edits
    libraries        compares, with the descriptions that `fingerprints` makes
    destination      remembers what ranks that stay up have been given
    inference        holds all that is concluded from the program's text
"""
