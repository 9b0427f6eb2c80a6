"""The tuning constants of the formula search. The prior is in `symbolic/priors.py`.

Scores are in nats, and a difference of 3 stands for odds of about 20 to 1.
"""

# The loop

MIN_SCORE_IMPROVEMENT = 0.1
"""A smaller gain is within the tolerance of the fits."""

MAX_SCORE_GAP = 6.0
"""A candidate further behind the incumbent has odds under 1 in 400, and is no alternative."""

FIT_MARGIN = 7.5
"""A proposal is fitted if its predicted score is this close. It exceeds MAX_SCORE_GAP, since predictions err."""

RESTART_GAIN = 12.0
"""After such a gain the trajectory and the noise have changed, so earlier proposals and fits are out of date."""

DECISIVE_GAP = 120.0
"""A choice of variables that is so far behind another is ranked as an approximation with cheap moves only."""

MAX_FITS_PER_MOVE = 24
"""Shared by the slots. Beyond the best few proposals of a slot, the rest differ by one negligible term."""

MAX_SCREENS_PER_SLOT = 5
"""A law that the grammar holds is nearly always found sooner. More screens only add terms to a wrong one."""

MIN_EFFECTIVE_SAMPLE_SIZE = 10.0
"""The lower limit for one series, however autocorrelated. With less, a trend could not justify two constants."""

MIN_TRUSTED_SAMPLE_COUNT = 60
"""With fewer rows, white residuals are weak evidence, since a flexible formula can absorb a pattern."""

APPROXIMATION_MARGIN = 10.0
"""About two terms. A formula with white residuals yields only to an approximate one that is this much shorter."""

MAX_FREE_CURVE_LEAD = 9.0
"""A formula whose score is further behind that of a fit's free curve only imitates it, and is not reported."""

# Marks

MAX_ALTERNATIVE_ODDS = 0.12
"""The summed odds of a `supported` formula's alternatives, which leave it a posterior probability of about 90%."""

MAX_ALTERNATIVE_COUNT = 8
"""Listed for the user, who would not read more."""

MAX_EXTRAPOLATION_ERROR = 0.06
"""The relative error of a `supported` formula a little beyond the data, from its constants or an omitted term."""

EXTRAPOLATION_MARGIN = 0.25
"""That distance beyond the data, as a fraction of their range: as far as a next experiment might go."""

NEGLIGIBLE_ERROR = 0.01
"""A relative difference below this is no reason to prefer one formula, since sensors err as much."""

MAX_UNEXPLAINED_FRACTION = 0.3
"""The part of the variation that an `approximate` law may miss. A short law often fits a random walk within more."""

MAX_CANCELLATION = 50.0
"""The range of one term over that of its equation. Terms that cancel more imitate a derivative of their shape."""

FLEXIBLE_COUNT = 4
"""With this many constants and a factor, an equation can follow most curves. So many factors are a curve fit."""

MAX_SHORT_CONSTANT_COUNT = 5
"""In one variable: a source, a loss and a Hill curve. More can imitate any curve."""

NETWORK_ERROR_RATIO, NETWORK_ERROR_OFFSET = 1.5, 0.05
"""The network beats a formula whose held-out error exceeds its own by this ratio, plus this part of the variation."""

MIN_PATTERN_Z_SCORE = 1.3
"""The z-score of an approximate law's autocorrelation. A pattern is suspected, so a one-sided 10% test suffices."""

OUTLIER_Z_SCORE = 7.0
"""Gaussian noise never reaches this many standard deviations, and mildly heavy tails seldom do."""

MAX_OUTLIER_FRACTION = 0.02
"""If more of the values are outliers, the formula is more probably wrong than the data."""

# Proposals

MAX_TERM_COUNT = 9
"""A longer equation is no law that anyone would read."""

CATALOGUE_SIZE = 6000
"""The shortest terms that are screened, for each variable up to four. Longer ones are grown from those."""

SHORTLIST_SIZE = 500
"""Terms that enter the subset search, whose cost grows with their number."""

BEAM_WIDTHS = (12, 30, 16, 8)
"""Subsets kept with 0, 1, 2 and more inner constants. In one beam, pairs of wrong shapes would displace a right
subset whose constant lies between two grid values."""

PROPOSAL_COUNT = 30
"""Equations of one slot whose inner constants are fitted. It also bounds other lists of similar candidates."""

SURVIVOR_COUNTS = (48, 16, 8, 5, 5, 5)
"""Terms that get each further Gauss-Newton step in screening. Most are ruled out by their first."""

MAX_PROJECTION_STEPS = 12
"""Gauss-Newton steps on one equation's inner constants. A fit that needs more lies along a flat valley."""

COMPOSITE_COUNT = 2000
"""Composite terms that are screened, and four times as many for an equation that is no polynomial."""

MAX_COMPOSITE_VARIABLES = 8
"""Composite terms grow as the sixth power of the variables, so among more only half this many are combined."""

MAX_SUMMAND_CANDIDATES = 16
"""Monomials that are tried as a new summand of one composite factor, most probable first."""

MAX_SINUSOID_CYCLES = 300
"""Over the range of a variable. The scan's cost is proportional to it."""

POINT_SPACING = 0.4
"""Between the points at which proposals are evaluated, in standard deviations of the states. At this spacing a cubic
spline interpolates a difference between two equations to about 1%."""

POINT_COUNT_RANGE = (120, 500)
"""The limits on the number of those points. Fewer would save no time, and the cost grows with their square."""

PYSR_SECONDS = 15.0
"""For each search of a system's equation. A lone formula gets twice as long."""

# Systems

MAX_SEARCHED_SAMPLES = 2000
"""Rows that the search sees. More refine the constants, but seldom change the structure."""

MAX_STATES_WITH_HIDDEN = 4
"""Measured states. Among more, a lack of fit has too many other causes for a hidden state to be identified."""

CROSSINGS_PER_SEGMENT = 3
"""Crossings of a state's mean in one segment of an approximate law. Over more, a phase error hides all others."""

MAX_SPECIES_COUNT = 15
"""The species among which all reactions are screened. Their number grows as the fourth power, to 18,000 here."""
