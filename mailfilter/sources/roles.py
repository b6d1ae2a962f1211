"""Determines a folder's role from its name or its IMAP special-use attribute. Never raises."""

import re
from collections.abc import Iterable, Sequence

from mailfilter.sources.entry import FolderRole
from mailfilter.sources.gmail_labels import LABELS_BY_MEANING, is_state_label

HAM_ROLES = (FolderRole.INBOX, FolderRole.ARCHIVE, FolderRole.NOT_SPAM, FolderRole.UNKNOWN)

_NAMES_BY_ROLE = {
    FolderRole.INBOX: "inbox, 收件箱, 收件匣, 收件夹, 收信匣, 受信トレイ, 受信箱, 받은편지함, входящие, posteingang, "
    "boîte de réception, bandeja de entrada, recibidos, posta in arrivo, caixa de entrada, postvak in",
    FolderRole.ARCHIVE: "archive, archives, archived, 归档, 歸檔, 存档, 存檔, 封存, 已归档, 归档邮件, アーカイブ, "
    "보관함, архив, archiv, archivo, archivados, archivio, arquivo, arquivo morto, archief",
    FolderRole.NOT_SPAM: "ham, not spam, non-spam, no spam, not junk, non-junk, false positive, false positives, "
    "learn ham, train ham, 误判, 誤判, 误判邮件, 誤判郵件, 误报, 誤報, 误拦截, 非垃圾邮件, 非垃圾郵件, 不是垃圾邮件, "
    "不是垃圾郵件, 正常邮件, 正常郵件, 誤判定, 誤検知, 스팸 아님, не спам, kein spam, pas spam, no es spam, "
    "não é spam, geen spam",
    FolderRole.JUNK: "junk, spam, junk e-mail, junk email, junk mail, bulk mail, spam mail, spambox, learn spam, "
    "train spam, missed spam, 垃圾邮件, 垃圾郵件, 垃圾箱, 垃圾邮件箱, 垃圾邮箱, 垃圾信件, 垃圾信件匣, 垃圾信, 漏判, "
    "迷惑メール, 스팸함, спам, spamverdacht, courrier indésirable, indésirables, pourriel, correo no deseado, "
    "posta indesiderata, lixo eletrônico, ongewenste e-mail",
    FolderRole.TRASH: "trash, bin, deleted, deleted items, deleted messages, recycle bin, wastebasket, expunged, "
    "已删除, 已刪除, 已删除邮件, 已刪除郵件, 已删除项目, 刪除的郵件, 废纸篓, 废件箱, 垃圾桶, 回收站, ゴミ箱, 휴지통, "
    "корзина, papierkorb, gelöschte elemente, corbeille, éléments supprimés, papelera, elementos eliminados, "
    "cestino, lixeira, prullenbak",
    FolderRole.DRAFTS: "drafts, draft, templates, postponed, outbox, unsent messages, scheduled, 草稿, 草稿箱, 草稿夹, "
    "草稿匣, 发件箱, 寄件匣, 下書き, черновики, entwürfe, brouillons, borradores, bozze, rascunhos, concepten",
    FolderRole.SENT: "sent, sent items, sent mail, sent messages, 已发送, 已發送, 已发送邮件, 已发邮件, 已发件箱, "
    "已傳送, 寄件備份, 送信済み, 보낸편지함, отправленные, gesendet, gesendete elemente, envoyés, éléments envoyés, "
    "enviados, elementos enviados, posta inviata, verzonden",
    FolderRole.ALL_MAIL: "all, all mail, all messages, all mail including spam and trash, 所有邮件, 所有郵件, 全部邮件",
    FolderRole.CHATS: "chats, conversation history, 对话历史记录, 交談記錄",
    # Another filter or the provider fills the next four, so no user has reviewed their contents.
    FolderRole.VIRUS: "virus, viruses, infected, infected items, malware, 病毒, 病毒文件夹, 病毒邮件, 病毒郵件, "
    "病毒信件, 病毒資料夾, ウイルス, 바이러스, вирусы, viren, vírus, virussen",
    FolderRole.QUARANTINE: "quarantine, quarantined, suspicious, suspect, unsure, blocked, 隔离, 隔離, 隔离区, 隔離區, "
    "隔离邮件, 隔離郵件, 可疑邮件, 可疑郵件, 拦截邮件, 検疫, 격리, карантин, quarantäne, quarantaine, cuarentena, "
    "quarantena, quarentena",
    FolderRole.PHISHING: "phishing, phish, scam, scams, fraud, 钓鱼, 钓鱼邮件, 釣魚郵件, 网络钓鱼, 網路釣魚, 诈骗邮件, "
    "詐騙郵件, 欺诈邮件, フィッシング, 피싱, фишинг, hameçonnage",
    FolderRole.BULK: "bulk, ads, advertising, advertisements, promotions, clutter, graymail, greymail, 广告, 廣告, "
    "广告邮件, 廣告郵件, 廣告信件, 推广邮件, 推廣郵件, 促销邮件, 营销邮件, 群发邮件, 広告, プロモーション, 광고, "
    "프로모션, реклама, рассылки, werbung, publicité, publicités, publicidad, promociones, pubblicità, promozioni, "
    "publicidade, promoções, reclame",
    # Non-mail data that Exchange, Kolab and Apple Notes store in mail folders.
    FolderRole.NOT_MAIL: "calendar, calendars, contacts, suggested contacts, notes, tasks, journal, rss feeds, "
    "rss subscriptions, sync issues, 日历, 日曆, 行事曆, 联系人, 聯絡人, 連絡人, 通讯录, 便笺, 记事, 记事本, 記事, "
    "备忘录, 備忘錄, 任务, 日记, 同步问题, rss 源, 予定表, カレンダー, 連絡先, メモ, タスク, 일정, 연락처, 메모, "
    "календарь, контакты, заметки, задачи, kalender, kontakte, notizen, aufgaben, calendrier, tâches, calendario, "
    "contactos, notas, tareas, contatti, attività, calendário, contatos, tarefas, agenda, contactpersonen, notities",
}
# The attributes of RFC 6154, and Gmail's older equivalents.
_ROLES_BY_SPECIAL_USE = {
    "\\junk": FolderRole.JUNK,
    "\\spam": FolderRole.JUNK,
    "\\trash": FolderRole.TRASH,
    "\\drafts": FolderRole.DRAFTS,
    "\\sent": FolderRole.SENT,
    "\\all": FolderRole.ALL_MAIL,
    "\\allmail": FolderRole.ALL_MAIL,
    "\\archive": FolderRole.ARCHIVE,
    # Gmail's Starred and Important are views of mail in other folders, and Gmail itself fills Important.
    "\\flagged": FolderRole.ALL_MAIL,
    "\\important": FolderRole.ALL_MAIL,
}
# Spaces, hyphens and a trailing number are ignored in a name: Junk-1, sent-mail, "Spam 2026".
_IGNORED_CHARACTERS_PATTERN = re.compile(r"[\s_-]+|(?<!\d)\d[\d\s_-]*$")
_ROLES_BY_NAME = {
    name.replace(" ", "").replace("-", ""): role
    for role, names in _NAMES_BY_ROLE.items()
    for name in (*names.split(","), *LABELS_BY_MEANING.get(role, ()))
}


def get_role_by_name(name: str) -> FolderRole:
    """Return the role implied by `name`, which is one level of a folder path."""
    return _ROLES_BY_NAME.get(_IGNORED_CHARACTERS_PATTERN.sub("", name[:100].lower()), FolderRole.UNKNOWN)


def get_special_use_role(flags: Iterable[str]) -> FolderRole | None:
    return next(filter(None, (_ROLES_BY_SPECIAL_USE.get(flag.lower()) for flag in flags)), None)


def resolve_folder_role(levels: Sequence[FolderRole]) -> FolderRole:
    """Return the innermost known role in `levels`: the roles of a folder's ancestors and its own, outermost first.

    Any folder under Trash is deleted. Some servers put every folder under INBOX, so that role is not inherited.
    """
    if FolderRole.TRASH in levels:
        return FolderRole.TRASH
    inherited_roles = [role for role in levels[:-1] if role not in (FolderRole.ALL_MAIL, FolderRole.INBOX)]
    known_roles = [role for role in (*inherited_roles, *levels[-1:]) if role != FolderRole.UNKNOWN]
    if known_roles[-1:] in ([FolderRole.ARCHIVE], [FolderRole.INBOX]):  # Junk/Archive is old junk
        return next(
            (role for role in reversed(known_roles) if role not in (FolderRole.ARCHIVE, FolderRole.INBOX)),
            known_roles[-1],
        )
    return known_roles[-1] if known_roles else FolderRole.UNKNOWN


def rank_junk_folder(name: str) -> tuple[int, bool, str]:
    """Return a sort key whose minimum receives spam: Junk itself sorts before "Junk 2025" and "Learn spam"."""
    return name.count("/"), name.rpartition("/")[2].lower() not in ("junk", "spam"), name


def list_unknown_labels(labels: Sequence[str]) -> list[str]:
    """Return the Gmail `labels` that are the user's own, or in a language that is not listed."""
    return [label for label in labels if _get_label_role(label) == FolderRole.UNKNOWN and not is_state_label(label)]


def has_known_language(labels: Sequence[str]) -> bool:
    """Return whether one of `labels` is exactly a listed inbox or sent label. Others recur in unlisted languages."""
    return any(label.lower() in LABELS_BY_MEANING[meaning] for label in labels for meaning in ("inbox", "sent"))


def _get_label_role(label: str) -> FolderRole:
    return resolve_folder_role([get_role_by_name(level) for level in label.split("/")])


def resolve_gmail_folder(labels: Sequence[str]) -> tuple[str, FolderRole]:
    """Return the name and role of the folder that a message's Gmail `labels` correspond to."""
    labels_by_role = {_get_label_role(label): label for label in labels}
    if "Chat" in labels:
        labels_by_role[FolderRole.CHATS] = "Chat"
    non_ham_roles = [role for role in labels_by_role if role not in HAM_ROLES and role != FolderRole.ALL_MAIL]
    for role in (
        FolderRole.TRASH,
        FolderRole.JUNK,
        FolderRole.DRAFTS,
        FolderRole.SENT,
        *non_ham_roles,
        FolderRole.NOT_SPAM,
        FolderRole.INBOX,
    ):
        if role in labels_by_role:
            return labels_by_role[role], role
    return "Archive", FolderRole.ARCHIVE


def decode_folder_name(name: str) -> str:
    """Decode IMAP's modified UTF-7, which servers also use on disk. A mail client's plain "R&D" is left unchanged."""
    if "&" not in name:
        return name
    from imapclient import imap_utf7

    try:
        text: str = imap_utf7.decode(name.encode("ascii"))
        return text if imap_utf7.encode(text) == name.encode() else name
    except UnicodeError:
        return name
