"""The files that pip writes when it installs a distribution."""


def build_distribution_files(name, version, files, is_direct=False):
    """Return `files` with their metadata. If `is_direct`, pip was given a directory to install."""
    metadata = {
        "METADATA": f"Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n",
        "RECORD": "".join(f"{path},,\n" for path in files),
        "INSTALLER": "pip\n",
    }
    if is_direct:
        metadata["direct_url.json"] = '{"dir_info": {}, "url": "file:///src"}'
    return files | {f"{name}-{version}.dist-info/{key}": text for key, text in metadata.items()}
