"""The checks, in order. One that fails leaves out only those that depend on it."""

from moelora_plugin.commands.doctor import device, host, variables
from moelora_plugin.commands.doctor.finding import Finding
from moelora_plugin.terminal import cause


def examine(name: str) -> list[Finding]:
    findings = [
        *variables.check_settings(name),
        variables.check_plugin_list(name),
        host.check_entry_points(name),
    ]
    try:
        card = device.card_name()
    except Exception as error:  # a broken torch or driver can raise anything
        message = f"torch does not start ({cause(error)}). Reinstall it, and check the driver."
        return [*findings, *host.check_version(name), Finding("GPU", "fault", message)]
    from moelora_plugin.commands.doctor import tuned_configs  # imports torch

    of_host = host.check_version(name)
    if all(one.status != "fault" for one in of_host):
        of_host.append(host.check_targets(has_gpu=card is not None, host=name))
    return [*findings, *of_host, device.check(card, name), *tuned_configs.check(card)]
