"""The page on which a user lists, adds and removes their sender preferences."""

from starlette.responses import Response

from mailfilter.app.preferences import (
    InvalidSenderError,
    TooManyPreferencesError,
    add_preferences,
    find_quarantined_despite_preference,
    list_preferences,
    remove_preferences,
)
from mailfilter.policy.users import resolve_user
from mailfilter.store.address_search import is_address_match
from mailfilter.web.context import MAX_FORM_FIELD_COUNT, Notice, PageError, RequestContext


def handle_preferences(context: RequestContext) -> Response:
    address = context.user
    assert address  # an empty address would select every user's preferences
    # The preferences of `li+shop@` are those of `li@`, which this link does not cover.
    if (owner := resolve_user(address, context.settings)) != address:
        return context.render_page("preferences.html", preferences=[], owner=owner, sender_filter="")
    if context.request.method == "POST":
        is_addition = context.get_form_value("action") == "add"
        context.notices.append(_add_sender(context, address) if is_addition else _remove_senders(context, address))
    sender_filter = context.get_query_parameter("sender")
    matches = [
        preference
        for preference in list_preferences(context.settings, address)
        if not sender_filter or is_address_match(sender_filter, preference.sender)
    ]
    displayed = matches[: MAX_FORM_FIELD_COUNT // 2]
    return context.render_page(
        "preferences.html",
        preferences=displayed,
        owner="",
        sender_filter=sender_filter,
        omitted_count=len(matches) - len(displayed),
        quarantined_by_preference=find_quarantined_despite_preference(context.settings, address, displayed),
    )


def _add_sender(context: RequestContext, user: str) -> Notice:
    _, label = context.translate, context.get_form_value("label")
    if label not in ("ham", "spam"):
        raise PageError(400, "bad-request")
    try:
        [added] = add_preferences(context.settings, user, [context.get_form_value("address")], spam=label == "spam")
    except InvalidSenderError:
        return Notice("error", _("Nothing was added. Enter one whole address, such as news@example.com."))
    except TooManyPreferencesError:
        return Notice("error", _("Nothing was added, because your list is full. Remove some senders first."))
    if label == "spam":
        return Notice("success", _("Blocked {sender}.", sender=added.sender))
    return Notice("success", _("Allowed {sender}.", sender=added.sender))


def _remove_senders(context: RequestContext, user: str) -> Notice:
    _ = context.translate
    if not (senders := context.get_form_values("sender")):
        return Notice("warning", _("Nothing was selected. Select the senders first."))
    if count := len(remove_preferences(context.settings, user, senders)):
        return Notice("success", _("Removed {n} preference.|Removed {n} preferences.", n=count))
    return Notice("warning", _("Nothing was changed: those senders were already removed."))
