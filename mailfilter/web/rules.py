"""The admin's page of rules, with each rule's recent hits. The rules are edited in config.toml."""

from starlette.responses import Response

from mailfilter.app.rules import RECENT_DAY_COUNT, list_rules_with_hits
from mailfilter.web.context import RequestContext


def handle_rules(context: RequestContext) -> Response:
    return context.render_page(
        "rules.html",
        rules=list_rules_with_hits(context.settings),
        day_count=min(RECENT_DAY_COUNT, context.settings.history_days),
    )
