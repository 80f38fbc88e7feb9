"""What the administrator chooses."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    trainer_image: str
    """For jobs with no cluster.image."""
    service_accounts: frozenset[str] = frozenset()
    """The names that cluster.serviceAccountName may have."""
    poll_seconds: float = 10
    """How often a job that is under way is looked at, and its trainer asked for progress."""
