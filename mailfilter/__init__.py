"""A spam filter for Chinese and English mail: `Filter(home).check(raw)` and `.learn(raw, spam=True)`."""

__version__ = "1.2.0"
__all__ = ["Decision", "Filter", "MailfilterError", "Verdict"]

# Names are imported lazily, and `typing` never, because `mailfilter filter` starts once per message.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from mailfilter.classifier.verdict import Verdict
    from mailfilter.engine import Filter
    from mailfilter.errors import MailfilterError
    from mailfilter.policy.decision import Decision
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        module_names = {
            "Decision": "policy.decision",
            "Filter": "engine",
            "MailfilterError": "errors",
            "Verdict": "classifier.verdict",
        }
        if name not in module_names:
            raise AttributeError(f"module 'mailfilter' has no attribute {name!r}")
        return getattr(import_module(f"mailfilter.{module_names[name]}"), name)
