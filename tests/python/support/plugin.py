import contextlib

import opsmith


@contextlib.contextmanager
def plugged_in():
    """Enables the plug-in. The dictionary then holds how often each kernel ran meanwhile."""
    ran = {}
    before = opsmith.fbgemm.call_counts()
    opsmith.fbgemm.enable()
    try:
        yield ran
    finally:
        opsmith.fbgemm.disable()
        for name, count in opsmith.fbgemm.call_counts().items():
            if count > before.get(name, 0):
                ran[name] = count - before.get(name, 0)
