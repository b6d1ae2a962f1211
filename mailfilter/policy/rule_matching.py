"""Evaluates the rules, including the allowlists and blocklists, for one message. Pure, and never raises.

A sender can be forged, so a rule that depends on the sender favors mail only if that sender is authenticated.
"""

from collections.abc import Iterable

from mailfilter.authentication.results import evaluate_authentication
from mailfilter.config.settings import Settings
from mailfilter.message.address import decode_envelope_address, split_address
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers import trace
from mailfilter.policy.client import find_client_address, is_from_allowed_network
from mailfilter.policy.direction import detect_direction
from mailfilter.policy.logins import find_login
from mailfilter.policy.rule_addresses import AddressIndex
from mailfilter.policy.rule_effects import NO_EFFECTS, Effects, combine_effects
from mailfilter.policy.rule_index import RuleIndex, get_rule_index
from mailfilter.policy.users import resolve_user


def match_rules(raw: bytes, envelope: Envelope, settings: Settings, content_mask: int = 0) -> RuleMatches | None:
    """Return None if there are no rules or lists. `content_mask` is the result of `ContentIndex.match`."""
    index = get_rule_index(settings)
    return RuleMatches(index, raw, envelope, settings, content_mask) if index.rules else None


class RuleMatches:
    """`_mask` has the rules whose conditions hold, other than `recipient` and `signal`, which differ by recipient."""

    def __init__(
        self,
        index: RuleIndex,
        raw: bytes,
        envelope: Envelope,
        settings: Settings,
        content_mask: int,
        extra_mask: int = 0,
    ) -> None:
        """`extra_mask` has rules that are evaluated whatever their `direction`."""
        self._raw, self._envelope, self._settings = raw, envelope, settings
        self._index, self._content_mask = index, content_mask
        self._unauthenticated_mask = 0
        self._authentication_problem = ""
        masks = index.masks_by_key
        self.direction = detect_direction(raw, envelope, settings)
        is_outgoing = self.direction != "incoming"
        self._mask = index.masks_by_direction["outgoing" if is_outgoing else "incoming"] | extra_mask
        self._mask &= content_mask | ~masks["content"]
        if self._mask & masks["client"]:
            self._mask &= index.clients.match(find_client_address(raw, envelope)) | ~masks["client"]
        if self._mask & (masks["sender"] | index.claim_mask):
            self._match_sender(find_login(raw, envelope, settings) if is_outgoing else "")

    def match_both_directions(self) -> RuleMatches:
        """Return the matches of an outgoing message with the rules for incoming mail included."""
        incoming_mask = self._index.masks_by_direction["incoming"]
        return RuleMatches(self._index, self._raw, self._envelope, self._settings, self._content_mask, incoming_mask)

    def get_effects(self, recipient: bytes | None, signals: Iterable[str]) -> Effects:
        """Return the effects for `recipient`, or with None those of the rules that name no recipient."""
        index, mask = self._index, self._mask
        if not mask:
            return NO_EFFECTS
        if recipient_mask := mask & index.masks_by_key["recipient"]:
            addresses = [] if recipient is None else self._list_recipient_addresses(recipient)
            mask &= index.recipients.match(addresses) | ~recipient_mask
            if mask & recipient_mask:
                mask = self._apply_list_precedence(mask, "recipients", index.recipients, addresses, addresses)
        if signal_mask := mask & index.masks_by_key["signal"]:
            fired_mask = 0
            for name in index.masks_by_signal.keys() & signals:
                fired_mask |= index.masks_by_signal[name]
            mask &= fired_mask | ~signal_mask
        if not mask:
            return NO_EFFECTS
        matches = [(rule, not bit & self._unauthenticated_mask) for bit, rule in index.list_rules(mask)]
        return combine_effects(matches, self._settings)

    def has_threshold(self) -> bool:
        """Return whether a rule may set the threshold for some recipient."""
        return bool(self._mask & self._index.threshold_mask)

    def get_warning(self, effects: Iterable[Effects]) -> str:
        """Return why a rule of `effects` did not favor the message, or ""."""
        name = next(filter(None, (candidate.ignored_rule for candidate in effects)), "")
        if not (name and self._authentication_problem):
            return ""
        subject = name if name in self._index.list_bits else f"the rule {name}"
        return f"{subject} was not applied: {self._authentication_problem}"

    def _match_sender(self, login: str) -> None:
        index, sender_mask = self._index, self._index.masks_by_key["sender"]
        sender, from_addresses = decode_envelope_address(self._envelope.sender), trace.parse_from_addresses(self._raw)
        # With several From addresses a mail client may display any of them, so none is authenticated.
        from_address = from_addresses[0] if len(from_addresses) == 1 else ""
        addresses = list({sender, *from_addresses})
        login_mask = self._match_login(login, sender) if login else 0
        self._mask &= index.senders.match(addresses) | login_mask | ~sender_mask
        if self.direction != "incoming":  # sites block their own domain against forgery
            self._mask &= index.senders.match_full_addresses(addresses) | ~index.list_bits.get("block_senders", 0)
        # A `client` condition authenticates the sender, as allow_networks does.
        claimed_mask = self._mask & (sender_mask | index.claim_mask) & ~(login_mask | index.masks_by_key["client"])
        if not claimed_mask:
            return
        authenticated_addresses, self._authentication_problem = self._authenticate(sender, from_address)
        authenticated_mask = index.senders.match(authenticated_addresses)
        if from_address and from_address in authenticated_addresses:
            authenticated_mask |= ~sender_mask
        self._unauthenticated_mask = claimed_mask & ~authenticated_mask
        if len(from_addresses) > 1:  # authenticating would not have helped, so allow_senders gives no warning
            self._mask &= index.senders.match([sender]) | ~index.list_bits.get("allow_senders", 0)
        if login:  # or a stolen account could raise its limit by forging an address that the site signs
            limit_bits = [bit for bit, rule in index.list_rules(claimed_mask) if rule.outbound_limit is not None]
            self._unauthenticated_mask |= sum(limit_bits)
        self._mask = self._apply_list_precedence(
            self._mask, "senders", index.senders, authenticated_addresses, addresses
        )

    def _match_login(self, login: str, sender: str) -> int:
        """Return the rules, other than lists, whose `sender` matches `login`. A bare login owns `login@any.domain`."""
        addresses = [login, sender] if "@" not in login and split_address(sender)[0] == login else [login]
        return self._index.senders.match(addresses) & ~sum(self._index.list_bits.values())

    def _authenticate(self, sender: str, from_address: str) -> tuple[list[str], str]:
        """Return the authenticated ones of `sender` and `from_address`, and why the others are not."""
        if is_from_allowed_network(self._raw, self._envelope, self._settings):
            return [sender, from_address], ""
        result = evaluate_authentication(self._raw, self._envelope, self._settings)
        passes = (sender, result.envelope_sender_passed), (from_address, result.authenticated_domain)
        problem = (
            "a sender could have written the Authentication-Results; see trust_results"
            if result.has_untrusted_pass
            else "the sender is not in allow_networks, and has no pass from dns_resolver or authserv_id"
        )
        return [address for address, passed in passes if passed], problem

    def _list_recipient_addresses(self, recipient: bytes) -> list[str]:
        if b"@" not in recipient and len(self._envelope.recipients) == 1:  # a login, as in `filter --for`
            original_addresses = map(decode_envelope_address, self._envelope.original_recipients)
            return [*original_addresses, resolve_user(recipient, self._settings)]
        return [decode_envelope_address(recipient)]

    def _apply_list_precedence(
        self, mask: int, kind: str, entries: AddressIndex, allow_addresses: list[str], block_addresses: list[str]
    ) -> int:
        """Remove the allowlist of `kind` from `mask` if the blocklist has a narrower entry."""
        allow_bit, block_bit = (self._index.list_bits.get(f"{prefix}_{kind}", 0) for prefix in ("allow", "block"))
        if mask & allow_bit and mask & block_bit:
            allow_specificity = entries.get_specificity(allow_addresses, allow_bit)
            if 0 < allow_specificity < entries.get_specificity(block_addresses, block_bit):
                return mask & ~allow_bit
        return mask
