// Progressive enhancement: every page works without this script.
"use strict";

// Remove the sign-in token from the address bar, and make a reload send a GET instead of repeating a POST.
const { canonicalUrl } = document.querySelector("[data-canonical-url]").dataset;
history.replaceState(history.state, "", canonicalUrl + location.hash);

// Enter submits a form through its inert default button.
const isInert = (submitEvent) => submitEvent.submitter?.formMethod === "dialog";

for (const selectAll of document.querySelectorAll("[data-select-all]")) {
  const checkboxes = [...selectAll.form.querySelectorAll(".checkbox input")];
  const caption = selectAll.nextElementSibling;
  const defaultCaption = caption.textContent;
  // The selection is stored by value, so that Back restores it onto the same rows. Submitting it clears it.
  checkboxes.forEach((checkbox) => (checkbox.checked = history.state?.selectedValues?.includes(checkbox.value)));
  selectAll.form.addEventListener("submit", (event) => isInert(event) || history.replaceState(null, ""));
  const updateSelection = () => {
    const selectedValues = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
    const checkedCount = selectedValues.length;
    history.replaceState({ selectedValues }, "");
    selectAll.checked = checkedCount === checkboxes.length;
    selectAll.indeterminate = checkedCount > 0 && !selectAll.checked;
    caption.textContent = checkedCount ? caption.dataset.count.replace("#", checkedCount) : defaultCaption;
  };
  selectAll.addEventListener("change", () => checkboxes.forEach((checkbox) => (checkbox.checked = selectAll.checked)));
  selectAll.form.addEventListener("change", updateSelection);
  selectAll.parentElement.hidden = false;
  updateSelection();
}

// A release may take a few seconds, and a second click would replace its response with "already released".
for (const form of document.querySelectorAll("form[method=post]")) {
  form.addEventListener("submit", (event) => {
    if (isInert(event)) return;
    if (form.ariaBusy) event.preventDefault();
    form.ariaBusy = "true";
    setTimeout(() => (form.ariaBusy = null), 10000);
  });
  addEventListener("pageshow", () => (form.ariaBusy = null));
}

for (const input of document.querySelectorAll("[data-max-size]")) {
  input.addEventListener("change", () => {
    input.setCustomValidity(input.files[0]?.size > input.dataset.maxSize ? input.dataset.tooLarge : "");
    input.reportValidity();
  });
}
