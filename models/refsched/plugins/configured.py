"""The base of the built-in plugins that take arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from refsched.api.fields import Field
from refsched.config.model import arguments_field
from refsched.framework.handle import Handle
from refsched.framework.interfaces import Plugin

Settings = TypeVar("Settings")


class Configured(Plugin, ABC, Generic[Settings]):
    """Reading is apart from building, because a disabled plugin's arguments are validated too."""

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        super().__init__(args, handle)
        self.settings = self.read_settings(arguments_field(args))

    @staticmethod
    @abstractmethod
    def read_settings(args: Field) -> Settings: ...
