"""The tables of a plan, which `fleet up` also fills from its flags.

A value that passes these models is well formed. Whether this host can do it is checked later.
"""

from penstock.specs.fleet import FleetSpec, TargetSpec
from penstock.specs.limits import DEFAULT_TOLERANCE, CriteriaSpec, GroupSpec, LimitSpec, RatesSpec
from penstock.specs.load import BaseLoadSpec, LoadSpec
from penstock.specs.plan import MAX_LOADS, CapacitySpec, MatrixSpec, Plan, VhostPlan
from penstock.specs.tenants import TenantSpec
from penstock.specs.values import (
    MAX_NAME_LENGTH,
    RATES,
    Backend,
    Bus,
    Conflict,
    Count,
    FileBackend,
    ListOf,
    LongName,
    Name,
    NonEmptyListOf,
    ObjectName,
    OneOrMoreOf,
    Pattern,
    Size,
    Spec,
    Stack,
    State,
    WholeMebibytes,
    check_block_size,
    check_drive,
    check_name,
    check_object_name,
    writes,
)

__all__ = [
    "DEFAULT_TOLERANCE",
    "MAX_LOADS",
    "MAX_NAME_LENGTH",
    "RATES",
    "Backend",
    "BaseLoadSpec",
    "Bus",
    "CapacitySpec",
    "Conflict",
    "Count",
    "CriteriaSpec",
    "FileBackend",
    "FleetSpec",
    "GroupSpec",
    "LimitSpec",
    "ListOf",
    "LoadSpec",
    "LongName",
    "MatrixSpec",
    "Name",
    "NonEmptyListOf",
    "ObjectName",
    "OneOrMoreOf",
    "Pattern",
    "Plan",
    "RatesSpec",
    "Size",
    "Spec",
    "Stack",
    "State",
    "TargetSpec",
    "TenantSpec",
    "VhostPlan",
    "WholeMebibytes",
    "check_block_size",
    "check_drive",
    "check_name",
    "check_object_name",
    "writes",
]
