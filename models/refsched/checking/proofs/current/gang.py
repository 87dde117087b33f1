"""A gang does not flood the queue with activations."""

import z3

from refsched.checking.proofs.activations import activation_theorem
from refsched.plugins.coscheduling import Coscheduling

gang_activates_each_sibling_once = activation_theorem(
    Coscheduling, lambda assigned, min_member: z3.And(assigned == 1, assigned < min_member)
)
