"""The options with which each command over the corpus picks its chains and their sizes."""

import logging
import warnings

from corpus import CHAINS


def parse_with_chains(parser):
    """The chosen chains, and all the options. The packages' own warnings are silenced."""
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="only the chains whose name contains one of these")
    add("-m", type=int, nargs="+", default=[1, 37, 128], help="the numbers of tokens")
    add("-n", type=int, default=256, help="outputs; a multiple of 128")
    add("-k", type=int, default=512, help="inputs; a multiple of 128")
    options = parser.parse_args()
    chains = [c for c in CHAINS.values() if any(name in c.name for name in options.names or [""])]
    if not chains:
        parser.error(f"no chain matches; they are {', '.join(CHAINS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return chains, options
