"""The admin's pages for reviewing suspect training examples: the list, and the stored excerpt of one example."""

from starlette.responses import Response

from mailfilter.app.review import forget_examples, list_suspect_examples, read_example, set_example_labels
from mailfilter.errors import MailfilterError
from mailfilter.web.context import Notice, PageError, RequestContext
from mailfilter.web.search import PAGE_SIZE


def handle_review(context: RequestContext) -> Response:
    if context.request.method == "POST":
        context.notices += _apply_review_action(context)
    return context.render_page("review.html", examples=list_suspect_examples(context.engine, PAGE_SIZE))


def handle_example(context: RequestContext) -> Response:
    if not (content := read_example(context.engine, context.request.path_params["id"])):
        raise PageError(404, "not-learned")
    return context.render_page("review_example.html", content=content, row=context.get_query_parameter("row"))


def _apply_review_action(context: RequestContext) -> list[Notice]:
    _, action = context.translate, context.get_form_value("action")
    identities = list(dict.fromkeys(context.get_form_values("id")))
    if action not in ("ham", "spam", "forget"):
        raise PageError(400, "bad-request")
    if not identities:
        return [Notice("warning", _("Nothing was selected. Select the messages first."))]
    try:
        if action == "forget":
            count = forget_examples(context.engine, identities)
        else:
            count = set_example_labels(context.engine, identities, action == "spam")
    except MailfilterError as error:
        return [context.report_error(_("That failed, and nothing was changed."), error)]
    success_text = {
        "forget": _("Forgot {n} training example.|Forgot {n} training examples.", n=count),
        "spam": _("Learned {n} message as spam.|Learned {n} messages as spam.", n=count),
        "ham": _("Learned {n} message as ham.|Learned {n} messages as ham.", n=count),
    }[action]
    notices = [Notice("success", success_text)] if count else []
    if missing_count := len(identities) - count:
        text = _(
            "{n} message is no longer in the training set, and was skipped.|"
            "{n} messages are no longer in the training set, and were skipped.",
            n=missing_count,
        )
        notices.append(Notice("warning", text))
    return notices
