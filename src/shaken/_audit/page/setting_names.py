"""Settings as people read them."""

from shaken._store.run_records import NoiseLevel, NoiseTarget


def noise_name(setting: NoiseTarget) -> str:
    if setting.layers in (None, "all"):
        return setting.noise
    return f"{setting.noise} on {setting.layers}"


def setting_name(setting: NoiseLevel) -> str:
    return f"{noise_name(setting)} at σ = {setting.sigma:g}"


def in_plain_words(setting: NoiseLevel) -> str:
    """A setting, for those who have not met σ."""
    share, where = f"{100 * setting.sigma:.3g}%", "weights"
    if setting.layers not in (None, "all"):
        where = f"weights in {setting.layers}"
    return {
        "weights-relative": f"{share} noise on the {where}",
        "weights": f"noise of {setting.sigma:g} on the {where}",
        "pixels": f"{share} noise on the picture",
    }.get(setting.noise, f"{setting.noise} of strength {setting.sigma:g}")
