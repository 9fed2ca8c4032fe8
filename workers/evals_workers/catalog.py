"""The catalog of the scorers and targets that a process serves, which is fixed at start-up."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from itertools import chain
from typing import Any

from evals_core.declaration import AnyDeclaration
from evals_core.errors import InputError, ScorerUnavailableError
from evals_core.scorers import Scorer
from evals_core.serialization import decode_json, encode_json
from evals_core.targets import Target
from evals_workers.fingerprints import get_snapshot, take_snapshot
from evals_workers.messages import CallableDescriptor, CallableReference
from evals_workers.models.providers import ProviderSpec


class CallableCatalog:
    """Resolves the references in a batch to `declarations`, whose code it hashes now.

    `target_tags` has the tag of each target object in the suite that the process was forked for.
    The descriptor of each target states the addresses of `providers`.
    """

    def __init__(
        self,
        declarations: Iterable[AnyDeclaration],
        target_tags: Mapping[AnyDeclaration, str] = {},
        providers: Mapping[str, ProviderSpec] = {},
    ) -> None:
        self.target_tags = target_tags
        self.declarations = list(dict.fromkeys(declarations))
        self.descriptors: list[CallableDescriptor] = []
        self._indexes_by_key = defaultdict[str, list[int]](list)
        self._indexes_by_id = defaultdict[str, list[int]](list)
        for index, declaration in enumerate(self.declarations):
            take_snapshot(declaration)
            self.descriptors.append(build_descriptor(declaration, providers))
            self._indexes_by_key[declaration.key].append(index)
            self._indexes_by_id[declaration.id].append(index)
        self._configure_cached = lru_cache(maxsize=256)(_configure_declaration)

    def resolve_declaration(self, reference: CallableReference) -> AnyDeclaration:
        """Return the declaration for `reference`, with its config, ready to run the hashed code.

        Raises:
            ScorerUnavailableError: If there is none.
            StopRun: If a file that is part of its code has changed since it was hashed.
        """
        index = self._find_index(reference, self._indexes_by_key.get(reference.key, ()))
        if index is None:
            index = self._find_index(reference, self._indexes_by_id.get(reference.id, ()))
        if index is None:
            raise ScorerUnavailableError(f"the worker does not serve {reference.label}.")
        match = self.declarations[index]
        get_snapshot(match).activate()
        return match if match.key == reference.key else self._apply_settings(index, reference)

    def _find_index(self, reference: CallableReference, indexes: Iterable[int]) -> int | None:
        """Return one of `indexes` that can serve `reference`, preferably with its own config."""
        descriptors = self.descriptors
        matches = [index for index in indexes if descriptors[index].can_serve(reference)]
        configured = (index for index in matches if descriptors[index].has_same_config(reference))
        return next(chain(configured, matches), None)

    def _apply_settings(self, index: int, reference: CallableReference) -> AnyDeclaration:
        """Return the declaration at `index`, with the config and fields of `reference`."""
        match, changes = self.declarations[index], dict[str, Any]()
        descriptor = self.descriptors[index]
        sends_config = reference.config and not descriptor.is_sealed
        if sends_config or not descriptor.has_same_config(reference):
            changes["config"] = reference.config
        if isinstance(match, Scorer):
            changes["fields"] = reference.field_paths
        try:
            declaration = self._configure_cached(match, encode_json(changes))
        except InputError as error:
            message = f"the worker refused the config of {reference.label}: {error}"
            raise ScorerUnavailableError(message) from None
        if declaration.key != reference.key:
            message = f"the config sent for {reference.label} has the key {declaration.key[:8]}."
            raise ScorerUnavailableError(message)
        return declaration


def build_descriptor(
    declaration: AnyDeclaration, providers: Mapping[str, ProviderSpec]
) -> CallableDescriptor:
    """Describe `declaration` and its code and, if it is a target, the addresses of `providers`."""
    code = get_snapshot(declaration).description
    if isinstance(declaration, Target):
        addresses = {name: _hash_address(spec) for name, spec in providers.items()}
        code = replace(code, provider_addresses=addresses)
    return replace(CallableDescriptor.from_declaration(declaration), code=code)


def _hash_address(provider: ProviderSpec) -> str:
    """Return a digest, since an address may contain a secret."""
    return sha256((provider.effective_base_url + provider.query_suffix).encode()).hexdigest()[:16]


def _configure_declaration(declaration: AnyDeclaration, encoded_changes: bytes) -> AnyDeclaration:
    configured = declaration.replace(**decode_json(encoded_changes))
    configured.validate()
    return configured
