from .discovery import equations as equations
from .distillation import distil as distil
from .network import learn as learn
from .results import Discovery as Discovery
from .results import Distillation as Distillation
from .results import Law as Law
from .symbolic.grammar import Grammar as Grammar
