"""Where the tests' files are."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT, MODELS, FIXTURES = TESTS.parent, TESTS / "models", TESTS / "fixtures"
