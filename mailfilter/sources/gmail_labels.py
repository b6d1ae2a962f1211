"""Lists Gmail's system labels, which Takeout writes in the account's language. Never raises."""

# One row per language. A slash separates the spellings of one label, and the last column starts a category's label.
_COLUMNS = "inbox sent drafts trash junk archive unread starred opened important category".split()
_ROWS = (
    "inbox|sent|drafts/draft|trash/bin|spam|archived|unread|starred|opened|important|category",
    "收件箱|已发送/已发邮件|草稿|已删除邮件|垃圾邮件|已归档|未读|已加星标|已打开|重要/重要邮件|类别",
    "收件匣|寄件備份/已傳送|草稿|垃圾桶|垃圾郵件|已封存|未讀/未讀取|已加星號|已開啟|重要郵件|類別",
    "受信トレイ|送信済み/送信済みメール|下書き|ゴミ箱|迷惑メール|アーカイブ済み|未読|スター付き|開封済み"
    "|重要|カテゴリ",
    "받은편지함|보낸편지함|임시보관함|휴지통|스팸/스팸함|보관됨|읽지않음/읽지 않음|별표편지함|열림"
    "|중요/중요편지함|카테고리",
    "boîte de réception|envoyé/messages envoyés|brouillon/brouillons|corbeille|spam|archivé/archivés|non lu/non lus"
    "|suivis/messages suivis/favoris|ouvert/ouverts|important/importants|catégorie",
    "recibidos|enviado/enviados|borrador/borradores|papelera|spam|archivado/archivados|no leído/no leídos"
    "|destacado/destacados|abierto/abiertos|importante/importantes|categoría",
    "safata d'entrada|enviats|esborranys|paperera|correu brossa|arxivats|no llegits|destacats"
    "|oberts|importants|categoria",
    "caixa de entrada|enviadas/e-mails enviados/correio enviado|rascunho/rascunhos|lixeira/lixo/caixote do lixo|spam"
    "|arquivado/arquivados/arquivadas|não lida/não lidas/não lido/não lidos|com estrela|aberto/abertos/aberta/abertas"
    "|importante|categoria",
    "posta in arrivo|inviati/inviata/posta inviata|bozza/bozze|cestino|spam|archiviati/archiviato|da leggere/non letti"
    "|speciali|aperti/aperto|importanti|categoria",
    "posteingang|gesendet|entwurf/entwürfe|papierkorb|spam|archiviert|ungelesen|markiert|geöffnet|wichtig|kategorie",
    "inbox|verzonden/verzonden berichten|concepten|prullenbak|spam|gearchiveerd|ongelezen|met ster|geopend|belangrijk"
    "|categorie",
    "inkorgen/inkorg|skickat/skickade|utkast|papperskorgen|skräppost|arkiverade|olästa/oläst"
    "|stjärnmärkt|öppnade|viktigt"
    "|kategori",
    "indbakke|sendt/sendte mails|kladder|papirkurv|spam|arkiveret|ulæst/ulæste|stjernemarkeret|åbnet|vigtig|kategori",
    "innboks|sendt/sendt e-post|utkast|papirkurv|søppelpost|arkivert|ulest/uleste|stjernemerket|åpnet|viktig|kategori",
    "postilaatikko|lähetetyt/lähetetyt viestit|luonnokset|roskakori|roskaposti|arkistoitu|lukematon/lukemattomat"
    "|tähdellä merkityt|avattu|tärkeät|luokka",
    "odebrane|wysłane|wersje robocze|kosz|spam|zarchiwizowane|nieprzeczytane|oznaczone gwiazdką"
    "|otwarte|ważne|kategoria",
    "doručené/doručená pošta|odesláno/odeslané/odeslaná pošta|koncepty|koš|spam|archivováno|nepřečtené|s hvězdičkou"
    "|otevřeno|důležité|kategorie",
    "beérkező levelek|elküldött/elküldött levelek|piszkozatok|kuka|spam|archivált|olvasatlan|csillagozott|megnyitva"
    "|fontos|kategória",
    "mesaje primite|trimise/mesaje trimise|mesaje nefinalizate|coș de gunoi|spam|arhivate|necitite|cu stea|deschise"
    "|importante|categoria",
    "входящие|отправленные|черновики|корзина|спам|в архиве|непрочитанные|помеченные|открытые|важные/важное|категория",
    "вхідні|надіслані|чернетки|кошик|спам|заархівовано|непрочитані|із зірочкою|відкриті|важливі|категорія",
    "εισερχόμενα|απεσταλμένα|πρόχειρα|κάδος απορριμμάτων|ανεπιθύμητα|αρχειοθετημένα|μη αναγνωσμένα|με αστέρι|ανοιγμένα"
    "|σημαντικά|κατηγορία",
    "gelen kutusu|gönderildi/gönderilenler/gönderilmiş postalar|taslaklar|çöp kutusu|spam|arşivlendi|okunmamış/okunmadı"
    "|yıldızlı|açıldı|önemli|kategori",
    "kotak masuk|terkirim/surat terkirim|draf|sampah|spam|diarsipkan|belum dibaca|berbintang|dibuka|penting|kategori",
    "hộp thư đến|đã gửi/thư đã gửi|thư nháp|thùng rác|thư rác|đã lưu trữ|chưa đọc|có gắn dấu sao"
    "|đã mở|quan trọng|danh mục",
)  # fmt: skip

# Keyed by a FolderRole's value, or by the name of a message state.
LABELS_BY_MEANING = {
    meaning: frozenset(label for cell in cells for label in cell.split("/"))
    for meaning, *cells in zip(_COLUMNS, *[row.split("|") for row in _ROWS], strict=True)
}
_STATE_LABELS = frozenset().union(*[LABELS_BY_MEANING[state] for state in ("unread", "starred", "opened", "important")])


def is_state_label(label: str) -> bool:
    """Return whether `label` is a flag, an inbox category or an IMAP keyword, and so names no folder."""
    label = label.lower()
    return label in _STATE_LABELS or label.startswith((*LABELS_BY_MEANING["category"], "imap_"))
