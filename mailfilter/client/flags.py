"""Parses the common forms of a command line without argparse, whose import takes longer than the command itself."""


def parse_simple_flags(arguments: list[str], setting_names: tuple[str, ...]) -> dict[str, str] | None:
    """Return the flags in `arguments` by name, or None if argparse is needed.

    Only `--name value` and `--name=value` are accepted, where the name is `home`, `for` or one of `setting_names`.
    """
    names_by_flag = {"--" + name.replace("_", "-"): name for name in ("home", "for", *setting_names)}
    flags = {}
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag not in names_by_flag or (not equals and (value := next(remaining, "-")).startswith("-")):
            return None
        flags[names_by_flag[flag]] = value
    return flags
