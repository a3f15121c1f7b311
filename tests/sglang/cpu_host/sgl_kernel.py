"""SGLang imports its compiled kernels even where it calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **options):
        raise NotImplementedError(f"The tests have no stand-in for sgl_kernel.{name}.")

    return refuse
